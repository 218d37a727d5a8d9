# BriLLM as published, which is BrillmCsConfig.published(): the mean memory, position encoding, and a bare energy norm.
#   brillm-cs train --recipe recipes/brillm-cs-published.yaml --data TRAIN --output_dir brillm
memory: mean
memory_size: 32
position_encoding: true
readout: false
node_terms: false
bigram_prior: false
energy_scale: 1.0
heavy_hitters: false
