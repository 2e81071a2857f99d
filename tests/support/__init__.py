import pytest

pytest.register_assert_rewrite("tests.support.masks", "tests.support.schema_oracle")
