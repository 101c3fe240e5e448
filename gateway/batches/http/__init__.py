"""The routes of the Files and Batch APIs."""
