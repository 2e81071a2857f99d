"""A Lark grammar for the patch format of Codex's `apply_patch` tool, and a patch in that format."""

PATCH_GRAMMAR = """\
start: "*** Begin Patch" LF operation+ "*** End Patch" LF?

operation: "*** Add File: " path ("+" /(.*)/ LF)+ -> add
    | "*** Delete File: " path
    | "*** Update File: " path ("*** Move to: " path)? edits?
path: /(.+)/ LF
edits: (("@@" | "@@ " /(.+)/) LF | ("+" | "-" | " ") /(.*)/ LF)+ ("*** End of File" LF)?

%import common.LF
"""
PATCH = """\
*** Begin Patch
*** Add File: café.txt
+"quoted" \\ text
+
*** Update File: main.py
@@ def main():
-\tpass
+\treturn 0
*** End Patch
"""
