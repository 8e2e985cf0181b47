"""A small DICOM export of composite films, for trying batchage and for its tests."""
