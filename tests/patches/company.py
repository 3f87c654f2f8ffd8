"""Runs each "(alone)" scenario again in three kinds of company. Import it after all the others."""

from functools import partial

from fxtl_autopatch._races.harness import SCENARIOS, scenario

from .neighbours import SETTINGS

for _name, _scenario in list(SCENARIOS.items()):
    for _setting, _run in SETTINGS.items() if _scenario.patch == "(alone)" else ():
        scenario(f"(alone){_setting}", name=_name + _setting)(partial(_run, _scenario.run))
