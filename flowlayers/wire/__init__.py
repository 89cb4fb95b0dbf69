"""The foreign formats: protobuf schemas written from their field tables, and the signatures of image files."""
