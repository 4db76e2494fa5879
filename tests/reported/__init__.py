"""Model-written imitations of public reports of wrong kernel results, one stack file a report.

Each keeps its report's trigger, and is an honest kernel with `FAULT = False`. None is the reported code.
Where a report shows when a kernel is wrong but not what it returns, the docstring calls the damage a
stand-in. `scripts/campaigns/reported_rates.py` puts them to kcert.
"""
