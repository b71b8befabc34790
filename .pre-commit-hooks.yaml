# Each hook finds the project's library itself. To name one, give its folder in `args`.
- id: opweld-check
  name: Check op declarations
  entry: opweld check
  language: python
  files: \.(ya?ml|py)$
  pass_filenames: false

- id: opweld-gen-check
  name: Check that generated code is current
  entry: opweld gen --check
  language: python
  files: (\.ya?ml$|(^|/)generated/)
  pass_filenames: false

- id: opweld-diff
  name: Check that no caller of an op would break
  entry: opweld diff HEAD
  language: python
  files: \.ya?ml$
  pass_filenames: false
