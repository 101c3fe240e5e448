- id: kvgate-validate
  name: kvgate validate
  description: Check kvgate contracts.
  entry: kvgate validate
  language: python
  files: (^|[/.])kvgate\.ya?ml$
