"""Row sources: each storage layout of the rows behind the `RowSource` protocol."""
