"""Parts for streams of text and audio. They read no file format, and work under any loader."""
