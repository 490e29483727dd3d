"""Adds up the error of a tensor's bands."""

import threading

from floatx._interop.runtime import thread_count
from floatx._qarray.qarray import QArray
from floatx.checkpoint.meter import Meter, Squares
from floatx.checkpoint.pieces import PIECE_VALUES


class Tally:
    """Measuring is mostly one thread's work, for which all the encoder's would wait. So a band is
    measured while the next is encoded, unless the user has left some of the cores to others."""

    def __init__(self, n_values: int, threads: int | None) -> None:
        has_all_cores = thread_count(threads) >= thread_count(None) > 1
        self._overlaps = has_all_cores and n_values > PIECE_VALUES
        self._meter = Meter(1 if self._overlaps else threads)
        self._total: Squares | Exception = Squares()
        self._thread: threading.Thread | None = None

    def add(self, band: QArray, encoded: QArray) -> None:
        arguments = (self.total(), band, encoded)
        if self._overlaps:
            thread = threading.Thread(target=self._measure, args=arguments, daemon=True)
            try:
                thread.start()
                self._thread = thread
                return
            except RuntimeError:  # some Pythons start none once the main thread has ended
                pass
        self._measure(*arguments)

    def total(self) -> Squares:
        if self._thread:
            self._thread.join()
        if isinstance(self._total, Exception):
            raise self._total
        return self._total

    def _measure(self, before: Squares, band: QArray, encoded: QArray) -> None:
        try:
            self._total = before.joined(self._meter.measure(band, encoded))
        except Exception as error:
            self._total = error
