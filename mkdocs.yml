site_name: brillm-pic
site_description: Context compression for Hugging Face models
strict: true
exclude_docs: "*.py"

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  navigation_depth: 2
extra_css: [site.css]

markdown_extensions:
  - admonition
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/docstrings.py]
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false  # a class's docstring may list its fields as arguments
            docstring_section_style: list
            filters: ["!^_"]
            group_by_category: false
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start: index.md
  - Guides:
      - Ask your documents: pic-documents.md
      - Compress and generate: pic.md
      - Hold a long conversation: pic-chat.md
      - Use your own model: pic-decoders.md
      - Serve an agent: pic-serving.md
      - Use another engine: pic-engines.md
      - Plan a fleet: pic-fleet.md
      - Run on a GPU: pic-gpu.md
      - Train a compressor: pic-training.md
      - Compress images: pic-images.md
  - Background:
      - How PIC works: pic-method.md
      - Results: pic-results.md
  - Reference:
      - Commands and extras: pic-commands.md
      - Files: pic-files.md
      - The store: pic-store.md
      - API: api.md
      - Development: pic-development.md
  - BriLLM-CS:
      - Use it: brillm-cs.md
      - Convert BriLLM 0.5: brillm-cs-conversion.md
      - Train it: brillm-cs-training.md
      - The model: brillm-cs-model.md
      - Results: brillm-cs-results.md
