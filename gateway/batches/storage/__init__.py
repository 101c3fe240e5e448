"""Files and jobs on disk. Every function here waits for the disk, so it is called through `Folder.call`."""
