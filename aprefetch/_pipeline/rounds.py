"""The consumer's side of `lockstep()`, which waits for a batch in every lane."""

from typing import Any

from .cursor import NOT_YET, Cursor
from .lane import Lane, Parcel
from .transfer import move_on_delivery


class RoundCursor(Cursor):
    """Gives a tuple with one batch per member, all of one round."""

    def _in_round(self) -> list[Lane]:
        """Leave out the members that had the next round before their state was saved."""
        if not (ahead := self._pass.producer.router.ahead):
            return self._lanes
        number = self._lanes[ahead.index(min(ahead))].queue.round_gone + 1
        return [
            lane
            for lane, had in zip(self._lanes, ahead, strict=True)
            if had <= max(number, min(ahead))
        ]

    def _has_news(self) -> bool:
        lanes = self._in_round()
        heads = [lane.head() for lane in lanes]
        if self._out_of_round(lanes, heads):
            return True
        ended = self._pass.producer.ended
        lacking = [self._is_drained(lane) for lane in lanes if not lane.queue.ready]
        return all(lacking) if ended else any(lacking) or not lacking

    def _out_of_round(self, lanes: list[Lane], heads: list[Parcel | None]) -> list[Lane]:
        """Return the lanes headed by a fetch's error, or by a round that some lane has not got.

        Members that left an earlier pass at different points have kept different rounds.
        """
        pairs = list(zip(lanes, heads, strict=True))
        if errors := [lane for lane, head in pairs if head is not None and head.round is None]:
            return errors[:1]
        if self.pipeline.options.mode == "first_free":
            return []
        due = max(head.round or 0 if head else lane.queue.round_gone + 1 for lane, head in pairs)
        return [lane for lane, head in pairs if head is not None and (head.round or 0) < due]

    def _take_ready(self) -> Any:
        ended = self._pass.producer.ended
        lanes = self._in_round()
        heads = [lane.head() for lane in lanes]
        if strays := self._out_of_round(lanes, heads):
            for lane, parcel in self._take_from(strays):
                if parcel.round is None:
                    raise self._error_of([(lane, parcel)])
                lane.skip(parcel)
            return NOT_YET
        lacking = [lane for lane, head in zip(lanes, heads, strict=True) if head is None]
        if len(lacking) == len(heads):
            return self._end()
        if lacking and (not ended or any(lane.queue.held() for lane in lacking)):
            return NOT_YET
        taken = self._take_from([lane for lane in lanes if lane not in lacking])
        if len(taken) < len(heads) and self.is_out():  # closing has emptied some lanes
            for lane, parcel in taken:
                lane.drop(parcel) if lane.is_dropping() else lane.put_back(parcel)
            return NOT_YET
        for lane, parcel in taken:
            if parcel.late:
                move_on_delivery(parcel, lane, self.pipeline.options)
        if any(parcel.error is not None for _, parcel in taken):
            raise self._error_of(taken)
        batches = {lane: lane.deliver(parcel) for lane, parcel in taken}
        return tuple(map(batches.get, self._lanes))

    def _take_from(self, lanes: list[Lane]) -> list[tuple[Lane, Parcel]]:
        return [(lane, parcel) for lane in lanes if (parcel := lane.take()) is not None]
