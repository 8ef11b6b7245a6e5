site_name: fejax
# The README is the first page, so links work alike in the repository and on the site.
docs_dir: .
site_dir: site
exclude_docs: |
  *
  !/README.md
  !/CHANGELOG.md
  !/docs/**/*.md
  !/docs/*.png
  !/notebooks/*.ipynb
  !/notebooks/README.md
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions: [pymdownx.highlight, pymdownx.superfences]

plugins:
  - search
  - same-dir
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/reference/examples.py]
            filters: ["!^_"]
            inherited_members:
              [covariance, draws, encode, entropy, kl_divergence, log_prob, renyi_divergence, sample, stddev]
            members_order: alphabetical
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false

nav:
  - README.md
  - Start:
      - docs/conventions.md
      - docs/paper.md
      - docs/migrating.md
      - notebooks/README.md
  - Packages:
      - docs/core.md
      - docs/optim.md
      - docs/maxent.md
      - docs/variational.md
      - docs/sampling.md
      - docs/latent.md
      - docs/amortised.md
      - docs/pac_bayes.md
      - docs/information.md
  - Further:
      - docs/scaling.md
      - docs/extending.md
      - docs/performance.md
      - CHANGELOG.md
  - Reference:
      - docs/reference/fejax.md
      - docs/reference/optim.md
      - docs/reference/maxent.md
      - docs/reference/variational.md
      - docs/reference/sampling.md
      - docs/reference/latent.md
      - docs/reference/pac_bayes.md
      - docs/reference/information.md
      - docs/reference/plot.md
