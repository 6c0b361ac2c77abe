<annotation>
<filename>00003.jpg</filename>
<size><width>64</width><height>64</height><depth>3</depth></size>
<object><name>triangle</name><bndbox><xmin>14</xmin><ymin>32</ymin><xmax>36</xmax><ymax>54</ymax></bndbox></object>
<object><name>circle</name><bndbox><xmin>38</xmin><ymin>10</ymin><xmax>56</xmax><ymax>28</ymax></bndbox></object>
</annotation>
