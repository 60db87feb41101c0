- topology: racks
  cluster_default: true
  block:
    block_sizes: [18]
    blocks:
      - block: r1
        nodes: r1t[01-18]
      - block: r2
        nodes: r2t[01-18]
      - block: r3
        nodes: r3t[01-18]
