from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('shop', '0010_new_unique_field'),
    ]

    operations = [
        migrations.AlterField(
            model_name='order',
            name='sku',
            field=models.CharField(db_index=True, default='', max_length=40),
        ),
    ]
