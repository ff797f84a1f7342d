# The manual as a site. `make docs` fills build/pages with links to the repository's own files, and builds it.
site_name: pscluster
docs_dir: build/pages
site_dir: build/manual
use_directory_urls: false
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
theme:
  name: material
  font: false  # The theme would fetch its fonts from Google.
  features: [navigation.sections, content.code.copy, search.highlight]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}}  # As GitHub's.
not_in_nav: /configs/
nav:
  - README.md
  - Guides: [docs/guides/fine-tune.md, docs/guides/rented-machine.md, docs/guides/slow-link.md,
      docs/guides/slow-job.md, docs/guides/after-a-failure.md]
  - Your script: [docs/transformers.md, docs/lightning.md, docs/accelerate.md, docs/pytorch.md,
      docs/pytorch-exactness.md, docs/coming-from-ddp.md, docs/tables.md, docs/client.md]
  - Jobs and layers: [docs/job.md, docs/layers.md, docs/data.md, docs/caffe.md, docs/singa.md, docs/tools.md]
  - Machines: [docs/hosts.md, docs/cluster.md, docs/devices.md, docs/modes.md, docs/firewalls.md,
      docs/lost-launcher.md, docs/slurm.md, docs/containers.md, docs/nodes.md]
  - Runs: [docs/runs.md, docs/monitoring.md]
  - The project: [docs/guarantees.md, docs/security.md, docs/benchmarks.md, CHANGELOG.md, docs/design.md, CONTRIBUTING.md]
