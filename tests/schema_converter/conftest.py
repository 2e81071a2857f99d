import pytest

pytest.register_assert_rewrite("tests.schema_converter.checks")
