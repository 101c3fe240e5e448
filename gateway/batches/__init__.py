"""The OpenAI Files and Batch APIs: storage, the routes, and the running of jobs in the batch lane."""
