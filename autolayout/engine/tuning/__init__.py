"""Times, checks and chooses candidates, without knowing what they do."""
