"""From token shards to a speech language model: layouts, tasks, export and `SpeechLM`."""
