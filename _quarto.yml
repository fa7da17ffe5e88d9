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
          - 39_api.ipynb
      - section: Sound and pictures
        contents: "0[1-3]_*.ipynb"
      - section: The simulator
        contents: "0[4-9]_*.ipynb"
      - section: Data
        contents: "1[0-4]_*.ipynb"
      - section: Models
        contents:
          - auto: "1[5-9]_*.ipynb"
          - auto: "2[0-5]*.ipynb"
      - section: Predicting and training
        contents:
          - auto: "2[6-9]_*.ipynb"
          - auto: "3[0-3]_*.ipynb"
      - section: Tools
        contents: "3[4-8]_*.ipynb"
      - 40_replica.ipynb
