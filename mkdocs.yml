site_name: praxis-cudnn-attn
theme: readthedocs
use_directory_urls: false # so that the site also opens from the disk
hooks: [scripts/home_page.py]

# Any warning fails the build.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - With Pax:
      - training.md
      - cluster.md
      - testing.md
      - troubleshooting.md
      - versions.md
      - backends.md
      - performance.md
      - subclasses.md
  - Beyond training:
      - jax.md
      - variants.md
      - serving.md
  - Look-up:
      - api.md
      - support.md
      - experiments.md
      - hardware.md
      - CHANGELOG.md
  - For contributors:
      - design.md
      - contributing.md
