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
  - Guides:
      - tour.md
      - recipes.md
      - preflight.md
      - testing.md
      - jax.md
      - models.md
      - generation.md
      - serving.md
      - subclasses.md
      - variants.md
      - long-context.md
      - tuning.md
      - troubleshooting.md
  - Reference:
      - api.md
      - reference.md
      - backends.md
      - support.md
      - experiments.md
      - performance.md
      - versions.md
      - hardware.md
      - CHANGELOG.md
  - For contributors:
      - design.md
      - contributing.md
