"""The rules for roles are enough, and each of them is needed."""

import pytest

from tests.pairs.model import LOST_CHANGE, TWO_PRIMARIES, Model, Rule

_HARD_EVENTS = {
    "asks to take over",
    "asks to drop its standby",
    "asks to name a standby",
    "asks to hand over",
    "asks to void its old swaps",
    "leads, as rolled back",
    "keeps its copy",
    "starts over",
    "loses its disk",
}


@pytest.mark.parametrize(
    "changes, faults", [(2, 1), (1, 2), pytest.param(2, 2, marks=pytest.mark.long)]
)
def test_no_order_of_events_gives_two_primaries_or_loses_a_change(changes, faults):
    outcome = Model(changes, faults).explore()
    assert outcome.flaw is None, outcome.steps
    assert outcome.events >= _HARD_EVENTS and outcome.states > 10_000


@pytest.mark.parametrize("rule", Rule, ids=lambda rule: f"{rule.value}-{rule.name.lower()}")
def test_some_order_does_once_a_rule_is_removed(rule):
    outcome = Model(changes=2, faults=1, without=rule).explore()
    is_fencing = rule is Rule.A_NEW_PRIMARY_STOPS_FOLLOWING
    assert outcome.flaw == (TWO_PRIMARIES if is_fencing else LOST_CHANGE), outcome.steps
