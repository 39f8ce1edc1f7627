"""The annotations of object detection, in COCO's and YOLO's formats, as a row for each image."""
