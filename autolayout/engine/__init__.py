"""From a call's spec to its plan: the dispatcher, the race and the store."""
