"""Write data.zarr: 1,797 handwritten digits (Alpaydin and Kaynak) that ship with scikit-learn."""

import zarr
from sklearn.datasets import load_digits

pixels, digit = load_digits(return_X_y=True)
group = zarr.open_group("data.zarr", mode="w-")
group.create_array("pixels", data=pixels)
group.create_array("digit", data=digit)
