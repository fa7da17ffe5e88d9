project:
  type: website
  output-dir: _docs
  resources: [fonts]

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    toc-location: body
    toc-depth: 2
    code-overflow: wrap
    html-math-method: mathml
    grid: {body-width: 1100px, sidebar-width: 210px, margin-width: 0px, gutter-width: 1rem}

filters: [readme-links.lua, maths.lua]

website:
  title: EchoDiffusion
  navbar:
    background: dark
    search: true
    pinned: true
    left:
      - {text: Start the course, href: course/01_tour.ipynb}
      - {text: Guides, href: guides/hardware.ipynb}
      - {text: Reference, href: guides/reference.ipynb}
  page-navigation: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - section: The course
        contents: "course/*.ipynb"
      - section: Beyond the paper
        contents: "beyond/*.ipynb"
      - section: Acoustics
        contents: "acoustics/*.ipynb"
      - section: Guides
        contents:
          - guides/hardware.ipynb
          - guides/datasets.ipynb
          - guides/results.ipynb
          - guides/differences.ipynb
          - guides/limits.ipynb
          - guides/reference.ipynb
          - guides/contributing.ipynb
      - section: Internals
        contents: "internals/*.ipynb"
