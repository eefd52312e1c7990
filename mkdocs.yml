site_name: gpu_iforest
site_description: Isolation forests that find anomalies in millions of sensor readings
site_dir: build/manual
use_directory_urls: false # so that index.html opens with no server

nav:
  - index.md
  - tutorial.md
  - Tasks: [inputs.md, fitting.md, nightly.md, alerts.md, evaluating.md, gpu.md, scaling.md, python.md]
  - Reference: [forests.md, figures.md, commands.md, api.md, glossary.md, design.md]

theme:
  name: readthedocs
  highlightjs: false # so that the manual fetches nothing
extra_css: [tables.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - mkdocs-click
  - attr_list
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warnings: false} # Parameters that forests share are described once.
            docstring_section_style: list
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members_order: source
            filters: ["!^_"]
