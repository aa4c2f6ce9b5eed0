site_name: tschorus
site_description: Time series classification with small pretrained models
strict: true
use_directory_urls: false # so that the built site also opens from disk
exclude_docs: tools/
hooks: [docs/tools/hooks.py]

theme:
  name: readthedocs

extra_css: [style.css]

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Contents: contents.md
  - Tutorial: tutorial.md
  - How-to guides:
      - how-to/install.md
      - how-to/read-recordings.md
      - how-to/label.md
      - how-to/evaluate.md
      - how-to/fit-and-predict.md
      - how-to/regression.md
      - how-to/detect-anomalies.md
      - how-to/forecast.md
      - how-to/extract-features.md
      - how-to/orientation.md
      - how-to/unfamiliar-input.md
      - how-to/adapt.md
      - how-to/stream.md
      - how-to/gateway.md
      - how-to/export-onnx.md
      - how-to/run-on-a-device.md
      - how-to/batch-processing.md
      - how-to/benchmark.md
      - how-to/pretrain.md
  - Reference:
      - reference/commands.md
      - reference/api.md
      - reference/reading.md
      - reference/text-files.md
      - reference/formats.md
      - reference/time.md
      - reference/estimators.md
      - reference/evaluation.md
      - reference/output.md
      - reference/labelling.md
      - reference/streams.md
      - reference/model-file.md
      - reference/limits.md
      - reference/performance.md
      - reference/datasets.md
      - reference/glossary.md
  - Model cards:
      - models/overview.md
      - models/classifier.md
      - models/regressor.md
      - models/anomaly-detector.md
      - models/familiarity.md
      - models/ts2vec-fm.md
      - models/chorustic.md
      - models/ts2vec.md
      - models/ts2vec-forecaster.md
      - models/ts2vec-detector.md
      - models/pretraining-data.md
  - Development:
      - development/architecture.md
      - development/contributing.md
      - development/add-a-device.md
