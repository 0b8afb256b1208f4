"""The synthetic models that checks run, and the test cases of which they are made."""
