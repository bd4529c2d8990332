"""Captures by Dynamo that are the plain call's program, for the strategies that need one."""
