"""The quick path: many problems close to one that is already solved, wholly on the device.

It gives an answer only where the problem proves to be nearly quadratic. All other lanes are left
to the safeguarded loop.
"""
