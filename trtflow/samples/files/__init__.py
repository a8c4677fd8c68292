"""Images, sounds and texts as samples."""
