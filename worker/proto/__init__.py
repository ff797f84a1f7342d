"""The protobuf messages of other frameworks' files, and readers for their text and binary forms."""
