format: jb-book
root: index
parts:
  - caption: Studies
    chapters:
      - file: runs/your_grid
      - file: studies
      - file: departures
  - caption: Manual
    chapters:
      - file: manual/data
      - file: manual/audit
      - file: runs/datasets
      - file: manual/parameters
      - file: manual/methods
      - file: manual/results
      - file: manual/python
      - file: manual/performance
      - file: manual/architecture
