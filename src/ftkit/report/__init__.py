"""`ftkit report`: one self-contained HTML page that compares runs. It imports no ML library.

`runs.py` reads each run's folder, `charts.py` and `tables.py` turn the runs into curves and cells, and `page.py` puts
those into the template `page.html`. `page.js` draws the curves in the browser.
"""
