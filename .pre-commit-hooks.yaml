- id: torchmemlint
  name: torchmemlint
  description: Find what wastes or leaks memory in PyTorch code.
  entry: torchmemlint check --force-exclude
  language: python
  types_or: [python, jupyter]
  require_serial: true
  minimum_pre_commit_version: "2.9.2"
