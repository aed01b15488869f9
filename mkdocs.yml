site_name: jaxlik
site_description: Write a log-likelihood in JAX; get fits, inference, resampling and studies.
theme: readthedocs

nav:
  - Start: index.md
  - Examples: examples.md
  - Coming from R, statsmodels or SciPy: coming-from.md
  - Models:
      - Writing a likelihood: likelihood.md
      - Fitting: fitting.md
      - Expected information and simulation: response.md
      - Inference: inference.md
      - Plots: plots.md
  - Replicates:
      - Bootstrap: bootstrap.md
      - Permutation tests: permutation.md
      - Simulation studies: studies.md
      - Long runs: long-runs.md
      - GPUs: gpu.md
  - Look-up:
      - Reference: reference.md
      - Methods and conventions: methods.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
