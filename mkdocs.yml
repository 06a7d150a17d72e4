site_name: rlctl
site_description: Post-train language models with reinforcement learning.
site_dir: build/site

theme:
  name: material
  font: false  # web fonts would be loaded from a third party
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [sides.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as GitHub makes, so that a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

# With --strict, each warning fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Setting up a run:
          - guides/recipes.md
          - guides/data.md
          - guides/rewards.md
          - guides/sampling.md
          - guides/tools.md
          - guides/agents.md
          - guides/sandbox.md
          - guides/evaluation.md
      - Migrating:
          - Overview: guides/migrating.md
          - guides/from-trl.md
          - guides/from-verl.md
          - guides/from-miles.md
          - guides/from-swift.md
      - Algorithms:
          - guides/grpo.md
          - guides/rft.md
          - guides/distillation.md
          - guides/supervised.md
          - guides/selfplay.md
          - guides/plugins.md
      - Managing runs:
          - guides/tui.md
          - guides/steering.md
          - guides/tracking.md
          - guides/serving.md
          - guides/recovery.md
          - guides/storage.md
          - guides/daemon.md
      - Scaling up:
          - guides/large-models.md
          - guides/parallelism.md
          - guides/speculation.md
          - guides/engines.md
          - guides/cluster.md
          - guides/scaling-plan.md
          - guides/npu.md
  - Reference:
      - reference/commands.md
      - reference/recipe.md
      - reference/metrics.md
      - reference/python.md
      - reference/endpoint.md
      - reference/security.md
      - reference/performance.md
      - reference/hardware.md
  - Internals:
      - architecture.md
      - extending.md
      - contributing.md
