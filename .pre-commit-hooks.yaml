- id: vlmconv-check
  name: vlmconv check
  description: Derive each target of vlmconv.toml again, and compare it with vlmconv.lock.
  entry: vlmconv check
  language: python
  stages: [pre-commit]
  minimum_pre_commit_version: "3.2.0"
  # Weights are often untracked or stored elsewhere, so no list of changed files can tell that nothing moved.
  always_run: true
  pass_filenames: false
  require_serial: true
