project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    code-overflow: scroll
    html-math-method: mathml
    grid: {body-width: 1000px, sidebar-width: 230px, margin-width: 170px}

filters: [readme-links.lua]

website:
  title: EchoDiffusion
  navbar:
    background: dark
    search: true
  page-navigation: true
  sidebar:
    style: floating
    contents:
      - index.ipynb
      - section: Guides
        contents:
          - guides/hardware.ipynb
          - guides/datasets.ipynb
          - guides/results.ipynb
          - guides/differences.ipynb
          - guides/limits.ipynb
          - guides/contributing.ipynb
          - internals/api.ipynb
      - section: The course
        contents: "course/*.ipynb"
      - section: Beyond the paper
        contents: "beyond/*.ipynb"
      - section: Acoustics
        contents: "acoustics/*.ipynb"
      - section: Internals
        contents: "internals/*.ipynb"
