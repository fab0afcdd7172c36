"""PettingZoo parallel environments, each wrapped as one environment whose values have a slot for each agent."""
