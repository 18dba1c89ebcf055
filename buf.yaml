version: v2
modules:
  - path: .
    # Without this, buf sees every file twice: once more through the package's links.
    includes: [kvbaton/proto]
lint:
  use: [STANDARD]
breaking:
  use: [FILE]
