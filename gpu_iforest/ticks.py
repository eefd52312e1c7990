"""Times and lengths of time are int64 microseconds. Dates count from 1970."""

NO_TIME = -(1 << 63)  # NaT
SECOND = 1_000_000
MINUTE, HOUR, DAY = 60 * SECOND, 3600 * SECOND, 86_400 * SECOND
WEEK, YEAR = 7 * DAY, 365 * DAY
