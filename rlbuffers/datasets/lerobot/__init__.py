"""LeRobot's datasets, versions 2 and 3: Parquet, and a video for each camera."""
