"""Reading and writing files and URLs, for the store and the command line."""
