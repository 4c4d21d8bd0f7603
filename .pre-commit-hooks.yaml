- id: vlmconv-check
  name: vlmconv check
  description: Derive each target of vlmconv.toml again, and compare it with vlmconv.lock.
  entry: vlmconv check
  language: python
  # Weights are often untracked or stored elsewhere, so no list of changed files can tell that nothing moved.
  always_run: true
  pass_filenames: false
  require_serial: true
