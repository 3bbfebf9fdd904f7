"""Splits a chat's output into reasoning, content and tool calls as it is generated.

`output_parser.OutputParser` runs the reasoning parser and then the tool-call parser over one `scanner.Scanner`. No
parser sees where the text was cut into chunks, so a streamed output always equals a whole one.
"""
