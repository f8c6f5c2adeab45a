title: medlib
author: The medlib maintainers
copyright: "2027"
only_build_toc_files: true
execute:
  execute_notebooks: "off"  # papermill has run them
sphinx:
  config:
    # Jupyter Book's own list, less the extensions that fetch scripts or go unused.
    extensions:
      - sphinx_togglebutton
      - sphinx_copybutton
      - myst_nb
      - jupyter_book
      - sphinx_comments
      - sphinx_external_toc
      - sphinx_design
      - sphinx_book_theme
    html_static_path: [assets]
    html_css_files: [book.css]
    html_js_files: [phone.js]
    nb_ipywidgets_js:
      hub-shim.js: {}
      https://cdn.jsdelivr.net/npm/@jupyter-widgets/html-manager@1.0.15/dist/embed.js: {}
    html_context: {default_mode: auto}
    html_theme_options: {navbar_persistent: []}  # without it the phone menu does not open
    myst_heading_anchors: 3
    nb_code_prompt_show: Show more
    nb_code_prompt_hide: Show less
    nb_merge_streams: true
