"""The private APIs of Dynamo's tracer, each behind a plain name. They import Dynamo."""
