site_name: rlbuffers
site_dir: build/site
use_directory_urls: false # so that the pages also open as local files

theme:
  name: material
  font: false # nothing comes from another host
  features: [navigation.footer, navigation.sections, content.code.copy, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [site.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.superfences
  - toc: { permalink: true }

hooks: [scripts/mkdocs_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/mkdocs_hooks.py]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            line_length: 100
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

# scripts/mkdocs_hooks.py makes index.md and contributing.md, and adds the API's pages after these.
nav:
  - Home: index.md
  - Guides:
      - guides/ppo.md
      - guides/graphs.md
      - guides/off-policy.md
      - guides/world-models.md
      - guides/self-play.md
      - guides/token-agents.md
      - guides/simulators.md
      - guides/offline.md
      - guides/cluster.md
  - Data:
      - schemas.md
      - buffers.md
  - Collecting:
      - samplers.md
      - policies.md
      - vector-environments.md
      - multi-agent.md
      - simulators.md
      - clusters.md
      - failures.md
  - Training:
      - learning.md
      - replay.md
      - storage.md
      - datasets.md
      - runs.md
      - commands.md
  - Other libraries:
      - gymnasium.md
      - stable-baselines3.md
      - rlpyt.md
      - tensordict.md
  - Project:
      - reference.md
      - format.md
      - benchmarks.md
      - architecture.md
      - contributing.md
