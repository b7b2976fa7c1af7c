"""The methods of estimation, each an `Engine` from readings to an `Answer`."""
